//! Sizes, durations and amounts as users write them.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

super::serde_text::serde_as_text!(Size, HumanDuration);

const UNITS: [(char, u64); 4] = [('t', 1 << 40), ('g', 1 << 30), ('m', 1 << 20), ('k', 1 << 10)];

/// Bytes, read as Docker reads them: `512m` is 512 MiB.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(pub u64);

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.trim().to_ascii_lowercase();
        let bare = lower.strip_suffix("ib").or(lower.strip_suffix('b')).unwrap_or(&lower);
        let with_unit =
            UNITS.iter().find_map(|(unit, bytes)| Some((bare.strip_suffix(*unit)?, *bytes)));
        let (number, unit) = with_unit.unwrap_or((bare, 1));
        match number.trim().parse::<f64>().map(|number| number * unit as f64) {
            Ok(bytes) if (1.0..=(1u64 << 56) as f64).contains(&bytes) => Ok(Self(bytes as u64)),
            _ => Err(format!("`{text}` is not a size such as 512m or 4g")),
        }
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match UNITS.iter().find(|(_, bytes)| self.0.is_multiple_of(*bytes)) {
            Some((unit, bytes)) => write!(f, "{}{unit}", self.0 / bytes),
            None => write!(f, "{}", self.0),
        }
    }
}

impl Size {
    /// Rounded for reading: "1.5 MiB".
    pub fn rounded(self) -> String {
        indicatif::BinaryBytes(self.0).to_string()
    }
}

/// A duration such as `90m`, or bare seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct HumanDuration(pub Duration);

impl FromStr for HumanDuration {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const YEAR: Duration = Duration::from_secs(366 * 24 * 3600);
        let duration = match text.trim().parse() {
            Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
            // humantime reads `M` as months, which nobody means here.
            Err(_) => humantime::parse_duration(&text.to_ascii_lowercase()).ok(),
        };
        match duration {
            Some(duration) if !duration.is_zero() && duration <= YEAR => Ok(Self(duration)),
            _ => Err(format!("`{text}` is not a duration such as 90m, from 1ms to a year")),
        }
    }
}

impl fmt::Display for HumanDuration {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        humantime::format_duration(self.0).fmt(f)
    }
}

impl HumanDuration {
    /// Rounded for reading: "0.4s", "2m 5s".
    pub fn rounded(self) -> String {
        match self.0.as_secs() {
            0..10 => format!("{:.1}s", self.0.as_secs_f64()),
            seconds => Self(Duration::from_secs(seconds)).to_string(),
        }
    }
}

/// A finite number above zero. `nan` would silently turn a limit off.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, serde::Serialize)]
pub struct Positive(pub f64);

impl FromStr for Positive {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().trim_start_matches('$').parse::<f64>() {
            Ok(number) if number.is_finite() && number > 0.0 => Ok(Self(number)),
            _ => Err(format!("`{text}` is not a number above zero")),
        }
    }
}

impl<'de> serde::Deserialize<'de> for Positive {
    fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        super::serde_text::parse_scalar(from)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_binary_as_in_docker() {
        for (text, bytes) in
            [("512m", 512 << 20), ("4G", 4 << 30), ("1.5 GiB", 3 << 29), ("10kb", 10240), ("7", 7)]
        {
            assert_eq!(text.parse(), Ok(Size(bytes)));
            assert_eq!(Size(bytes).to_string().parse(), Ok(Size(bytes)));
        }
    }

    #[test]
    fn durations_take_units_or_bare_seconds() {
        for text in ["90m", "90M", "1h 30m", "5400"] {
            assert_eq!(text.parse(), Ok(HumanDuration(Duration::from_secs(5400))));
        }
    }

    #[test]
    fn values_that_would_switch_a_limit_off_are_refused() {
        for text in ["0", "-1", "nan", "inf", "", "lots"] {
            assert!(text.parse::<Size>().is_err(), "{text}");
            assert!(text.parse::<HumanDuration>().is_err(), "{text}");
            assert!(text.parse::<Positive>().is_err(), "{text}");
        }
    }
}
