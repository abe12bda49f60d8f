//! Values as people write them. A file tells numbers from text, and the environment may or may not.

use bytesize::ByteSize;
use serde::Deserialize;
use std::time::Duration;

/// A field's way to what the setting holds.
pub(super) trait Setting<T> {
    fn into_setting(self) -> T;
}

/// A field's way to what the builder's method takes.
pub(super) trait Plain {
    type Plain;
    fn into_plain(self) -> Self::Plain;
}

macro_rules! plain {
    ($($Field:ty => $Plain:ty, |$field:ident| $plain:expr;)*) => {$(
        impl Plain for $Field {
            type Plain = $Plain;

            fn into_plain(self) -> $Plain {
                let $field = self;
                $plain
            }
        }
    )*};
}

plain! {
    bool => bool, |on| on;
    u32 => u32, |count| count;
    u64 => u64, |count| count;
    usize => usize, |count| count;
    f64 => f64, |fraction| fraction;
    Text => String, |text| text.0;
    Span => Duration, |span| span.0;
    Servers => Vec<String>, |servers| match servers {
        Servers::List(servers) => servers,
        Servers::Joined(servers) => vec![servers],
    };
}

impl<T: Plain> Setting<T::Plain> for T {
    fn into_setting(self) -> T::Plain {
        self.into_plain()
    }
}

/// Its errors never quote it, as it may be a password.
#[derive(Clone, Deserialize)]
#[serde(from = "Scalar")]
pub(super) struct Text(String);

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected text or a whole number")]
enum Scalar {
    Text(String),
    Number(i64),
    Flag(bool),
}

impl From<Scalar> for Text {
    fn from(scalar: Scalar) -> Self {
        Self(match scalar {
            Scalar::Text(text) => text,
            Scalar::Number(number) => number.to_string(),
            Scalar::Flag(flag) => flag.to_string(),
        })
    }
}

#[derive(Clone, Deserialize)]
#[serde(untagged, expecting = "expected a list of servers, or one text with commas")]
pub(super) enum Servers {
    List(Vec<String>),
    Joined(String),
}

/// With plain spaces, and in lower case, where `5M` is five minutes and not five months.
fn squeezed(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ").to_lowercase()
}

#[derive(Clone, Deserialize)]
#[serde(try_from = "Text")]
pub(super) struct Span(Duration);

impl TryFrom<Text> for Span {
    type Error = String;

    fn try_from(Text(text): Text) -> Result<Self, String> {
        humantime::parse_duration(&squeezed(&text)).map(Self).map_err(|error| {
            format!("`{text}` is not a span of time such as `30s`, `5m` or `250ms`: {error}")
        })
    }
}

#[derive(Clone, Deserialize)]
#[serde(try_from = "Text")]
pub(super) struct Size(u64);

impl TryFrom<Text> for Size {
    type Error = String;

    fn try_from(Text(text): Text) -> Result<Self, String> {
        let size = squeezed(&text).parse::<ByteSize>();
        size.map(|size| Self(size.0))
            .map_err(|_| format!("`{text}` is not a size such as `64 MiB`"))
    }
}

impl Setting<usize> for Size {
    fn into_setting(self) -> usize {
        self.0.try_into().unwrap_or(usize::MAX)
    }
}

#[derive(Clone, Deserialize)]
#[serde(try_from = "Text", bound = "T: TryFrom<Text, Error = String>")]
pub(super) struct OrOff<T>(Option<T>);

impl<T: TryFrom<Text, Error = String>> TryFrom<Text> for OrOff<T> {
    type Error = String;

    fn try_from(text: Text) -> Result<Self, String> {
        let off =
            ["off", "false", "none"].iter().any(|off| text.0.trim().eq_ignore_ascii_case(off));
        (!off).then(|| text.try_into()).transpose().map(Self)
    }
}

impl TryFrom<Text> for u32 {
    type Error = String;

    fn try_from(Text(text): Text) -> Result<Self, String> {
        text.trim().parse().map_err(|_| format!("`{text}` is neither a count nor `off`"))
    }
}

impl<T: Plain> Setting<Option<T::Plain>> for OrOff<T> {
    fn into_setting(self) -> Option<T::Plain> {
        self.0.map(T::into_plain)
    }
}

impl Setting<Duration> for OrOff<Span> {
    fn into_setting(self) -> Duration {
        self.0.map_or(Duration::ZERO, |span| span.0)
    }
}

impl Setting<Option<u64>> for OrOff<Size> {
    fn into_setting(self) -> Option<u64> {
        self.0.map(|size| size.0)
    }
}
