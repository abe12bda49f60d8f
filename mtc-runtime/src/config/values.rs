//! Values as people write them. A file tells numbers from text, and the environment may or may not.

use bytesize::ByteSize;
use serde::Deserialize;
use std::{str::FromStr, time::Duration};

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
    Fraction => f64, |fraction| fraction.0;
    Secret => String, |secret| secret.0;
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

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected text or a number")]
enum Scalar {
    Text(String),
    Whole(i64),
    Real(f64),
    Flag(bool),
}

/// Taken as it is. No error quotes it.
#[derive(Clone, Deserialize)]
#[serde(from = "Scalar")]
pub(super) struct Secret(pub String);

impl From<Scalar> for Secret {
    fn from(scalar: Scalar) -> Self {
        Self(match scalar {
            Scalar::Text(text) => text,
            Scalar::Whole(number) => number.to_string(),
            Scalar::Real(number) => number.to_string(),
            Scalar::Flag(flag) => flag.to_string(),
        })
    }
}

/// Without the spaces and quotes that a file of variables may leave around it.
#[derive(Clone, Deserialize)]
#[serde(from = "Secret")]
pub(super) struct Text(pub String);

impl From<Secret> for Text {
    fn from(Secret(text): Secret) -> Self {
        Self(text.trim().trim_matches(['"', '\'']).to_owned())
    }
}

/// Read from text, since some sources would turn `on` or `1.4` into 1 if asked for a number.
#[derive(Clone, Deserialize)]
#[serde(try_from = "Text", bound = "T: FromStr")]
pub(super) struct Count<T>(T);

impl<T: FromStr> TryFrom<Text> for Count<T> {
    type Error = String;

    fn try_from(Text(text): Text) -> Result<Self, String> {
        text.replace('_', "")
            .parse()
            .map(Self)
            .map_err(|_| format!("`{text}` is not a count such as `1000`"))
    }
}

impl<T> Plain for Count<T> {
    type Plain = T;

    fn into_plain(self) -> T {
        self.0
    }
}

#[derive(Clone, Deserialize)]
#[serde(try_from = "Text")]
pub(super) struct Fraction(f64);

impl TryFrom<Text> for Fraction {
    type Error = String;

    fn try_from(Text(text): Text) -> Result<Self, String> {
        let (number, whole) =
            text.strip_suffix('%').map_or((&*text, 1.0), |percent| (percent, 100.0));
        let fraction = number.trim().parse().map(|number: f64| Self(number / whole));
        fraction.map_err(|_| format!("`{text}` is not a fraction such as `0.01` or `1%`"))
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
        let off = ["off", "false", "none"].iter().any(|off| text.0.eq_ignore_ascii_case(off));
        (!off).then(|| text.try_into()).transpose().map(Self)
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
