//! Types of values that check themselves as they are read, so that an error has its line.

use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};
use std::str::FromStr;
use std::time::Duration;

use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use toml::Value;

/// A TCP address, or none.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Listen(pub Option<SocketAddr>);

impl Default for Listen {
    fn default() -> Self {
        Self(Some((Ipv4Addr::LOCALHOST, 8437).into()))
    }
}

impl TryFrom<String> for Listen {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let address = (text != "off").then(|| text.replace("localhost:", "127.0.0.1:").parse()).transpose();
        address.map(Self).map_err(|_| format!("{text:?} is not an IP address and port, such as \"127.0.0.1:8437\""))
    }
}

impl Serialize for Listen {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(&self.0.map_or("off".into(), |address| address.to_string()))
    }
}

/// A length of time: `"90s"`, `"1h 30m"`, a number of seconds or `"forever"`.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Value")]
pub struct Period(pub Duration);

impl Period {
    pub const fn seconds(count: u64) -> Self {
        Self(Duration::from_secs(count))
    }
}

impl FromStr for Period {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let duration = match text.parse() {
            Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
            Err(_) if text == "forever" => Some(Duration::MAX),
            Err(_) => humantime::parse_duration(text).ok(),
        };
        duration.map(Self).ok_or(format!("{text:?} is not a length of time, such as \"90s\", \"2h\" or \"forever\""))
    }
}

impl TryFrom<Value> for Period {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        value.as_str().map_or_else(|| value.to_string().parse(), str::parse)
    }
}

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.0 == Duration::MAX { f.write_str("forever") } else { humantime::format_duration(self.0).fmt(f) }
    }
}

impl Serialize for Period {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(self)
    }
}

/// A number between two bounds, both included.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "f64")]
pub struct Within<const LOW: i32, const HIGH: i32>(f64);

impl<const LOW: i32, const HIGH: i32> TryFrom<f64> for Within<LOW, HIGH> {
    type Error = String;

    fn try_from(number: f64) -> Result<Self, String> {
        let fits = (f64::from(LOW)..=f64::from(HIGH)).contains(&number);
        fits.then_some(Self(number)).ok_or(format!("{number} is not between {LOW} and {HIGH}"))
    }
}

impl<const LOW: i32, const HIGH: i32> From<Within<LOW, HIGH>> for f32 {
    fn from(number: Within<LOW, HIGH>) -> f32 {
        number.0 as f32
    }
}

/// A list, of which a single item may stand without brackets.
#[derive(Clone, PartialEq, Serialize)]
pub struct List<T>(pub Vec<T>);

impl<T> Default for List<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<'de, T: DeserializeOwned> Deserialize<'de> for List<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let items = match Value::deserialize(from)? {
            items @ Value::Array(_) => items,
            item => Value::Array(vec![item]),
        };
        items.try_into().map(Self).map_err(|error| D::Error::custom(error.message()))
    }
}

/// A secret, which no error or listing repeats.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(try_from = "Value")]
pub struct Key(pub String);

impl TryFrom<Value> for Key {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let key = value.as_str().filter(|key| !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic()));
        key.map(|key| Self(key.into())).ok_or("a key is a string of ASCII letters, digits and signs, without spaces")
    }
}

impl Serialize for Key {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str("(hidden)")
    }
}

/// How much is logged.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Error,
    Warn,
    Info,
    Debug,
}
