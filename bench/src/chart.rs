//! The chart of `docs/performance.md`.

use plotters::prelude::*;

const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/hit.svg");

/// The first contender is set off from the rest.
pub fn draw(names: &[&str], nanos: &[f64]) {
    let area = SVGBackend::new(PATH, (720, 260)).into_drawing_area();
    area.fill(&WHITE).unwrap();
    let mut bars: Vec<_> = names.iter().zip(nanos).enumerate().collect();
    bars.sort_by(|a, b| b.1.1.total_cmp(a.1.1));
    let (longest, font) = (*bars[0].1.1, ("sans-serif", 16));
    let mut chart = ChartBuilder::on(&area)
        .caption(
            "Nanoseconds for a hit: 200 bytes, 10,000 Zipf text keys, no evictions",
            ("sans-serif", 20),
        )
        .margin(12)
        .y_label_area_size(130)
        .build_cartesian_2d(0.0..longest * 1.1, (0..bars.len() - 1).into_segmented())
        .unwrap();
    let name = |row: &SegmentValue<usize>| match row {
        SegmentValue::CenterOf(row) => bars.get(*row).map_or("", |bar| bar.1.0).to_owned(),
        _ => String::new(),
    };
    chart
        .configure_mesh()
        .disable_mesh()
        .y_label_formatter(&name)
        .y_label_style(font)
        .draw()
        .unwrap();
    for (row, (contender, (_, nanos))) in bars.iter().enumerate() {
        let colour = if *contender == 0 { RGBColor(31, 111, 235) } else { RGBColor(160, 168, 178) };
        let bar =
            Histogram::horizontal(&chart).style(colour.filled()).margin(6).data([(row, **nanos)]);
        chart.draw_series(bar).unwrap();
        let label = EmptyElement::at((**nanos, SegmentValue::CenterOf(row)))
            + Text::new(format!("{nanos:.0}"), (6, -6), font);
        chart.draw_series([label]).unwrap();
    }
    area.present().unwrap();
}
