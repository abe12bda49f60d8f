//! Compiles every Rust sample in the docs.
//!
//! Rustdoc links them into one program, where the names of their regions clash. So a sample that builds a
//! cache is marked `standalone_crate`.

macro_rules! pages {
    ($($name:ident: $path:literal,)*) => {$(
        #[doc = include_str!(concat!("../../", $path))]
        mod $name {}
    )*};
}

pages! {
    readme: "README.md",
    attributes: "docs/attributes.md",
    configuration: "docs/configuration.md",
    cookbook: "docs/cookbook.md",
    design: "docs/design.md",
    extending: "docs/extending.md",
    formats: "docs/formats.md",
    guarantees: "docs/guarantees.md",
    guide: "docs/guide.md",
    nesting: "docs/nesting.md",
    operations: "docs/operations.md",
    outbox: "docs/outbox.md",
    services: "docs/services.md",
    shielding: "docs/shielding.md",
    topologies: "docs/topologies.md",
    feed: "docs/feed.md",
    performance: "docs/performance.md",
    testing: "docs/testing.md",
}
