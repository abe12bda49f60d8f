//! Puts a valid sample in each target's corpus. Run it in this folder.

fn main() -> std::io::Result<()> {
    let targets = ["entry", "message", "outbox_row"];
    for (target, sample) in targets.iter().zip(mtc_runtime::contract::decoders::samples()) {
        std::fs::create_dir_all(format!("corpus/{target}"))?;
        std::fs::write(format!("corpus/{target}/sample"), sample)?;
    }
    Ok(())
}
