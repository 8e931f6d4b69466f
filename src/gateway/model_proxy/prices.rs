//! The price list, and what a reply's tokens cost by it.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde::Deserialize;

use super::usage::Usage;
use crate::config::{dirs, toml_file};
use crate::domain::{Charge, Tokens};
use crate::error::UserError;

/// The fee for one web search, at the most expensive provider.
const SEARCH_USD: f64 = 0.025;

/// The rates of each known model.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Prices {
    models: BTreeMap<String, Rates>,
}

/// US dollars per million tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Rates {
    input: f64,
    output: f64,
    cache_read: Option<f64>,
    cache_write: Option<f64>,
    cache_write_1h: Option<f64>,
    long_context: Option<LongContext>,
}

/// The factors by which rates rise when a request has more than `above` input tokens.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct LongContext {
    above: u64,
    input_factor: f64,
    output_factor: f64,
}

impl Prices {
    /// Loads the built-in list, overridden by the user's `prices.toml`.
    pub fn load() -> Result<Self> {
        let mut prices = Self::built_in()?;
        let path = dirs::config()?.join("prices.toml");
        if path.exists() {
            let own: Self = toml_file::parse(path.display(), &toml_file::read(&path)?)?;
            for (model, rates) in &own.models {
                ensure!(
                    rates.is_valid(),
                    UserError::input(
                        format!("{}: {model} has an impossible price", path.display()),
                        "use zero or more"
                    )
                );
            }
            prices.models.extend(own.models);
        }
        Ok(prices)
    }

    fn built_in() -> Result<Self> {
        toml_file::parse("prices.toml", include_str!("prices.toml"))
    }

    /// A model's rates. Only a date or `latest` may follow a known name: `-pro` would be a more
    /// expensive model.
    pub fn rates(&self, model: &str) -> Option<Rates> {
        let is_version = |rest: &str| {
            rest == "-latest"
                || rest.len() > 8
                    && rest.starts_with("-20")
                    && rest.bytes().all(|byte| b"-0123456789".contains(&byte))
        };
        if let Some(rates) = self.models.get(model) {
            return Some(*rates);
        }
        let (_, rates) = self
            .models
            .iter()
            .find(|(name, _)| model.strip_prefix(*name).is_some_and(is_version))?;
        Some(*rates)
    }

    /// The highest rate of any model for each kind of token. An unknown model is charged these.
    pub fn highest(&self) -> Rates {
        let [input, output, read, write, write_1h] = std::array::from_fn(|kind| {
            self.models.values().map(|rates| rates.per_kind()[kind]).fold(0.0, f64::max)
        });
        Rates {
            input,
            output,
            cache_read: Some(read),
            cache_write: Some(write),
            cache_write_1h: Some(write_1h),
            long_context: None,
        }
    }
}

impl Rates {
    /// Whether every rate and factor is finite and not negative.
    fn is_valid(self) -> bool {
        let factors =
            self.long_context.iter().flat_map(|long| [long.input_factor, long.output_factor]);
        self.per_kind().into_iter().chain(factors).all(|rate| rate.is_finite() && rate >= 0.0)
    }

    /// The rates for input, output, cache reads, cache writes and one-hour cache writes, with the
    /// missing ones filled in.
    fn per_kind(self) -> [f64; 5] {
        let write = self.cache_write.unwrap_or(self.input);
        [
            self.input,
            self.output,
            self.cache_read.unwrap_or(self.input),
            write,
            self.cache_write_1h.unwrap_or(write),
        ]
    }

    /// The tokens and the cost of `usage`.
    pub fn charge(self, usage: Usage) -> Charge {
        let [input, output, read, write, write_1h] = self.per_kind();
        let inputs = [
            (usage.input, input),
            (usage.cache_read, read),
            (usage.cache_write, write),
            (usage.cache_write_1h, write_1h),
        ];
        let tokens = Tokens {
            input: inputs.iter().fold(0, |sum, (count, _)| count.saturating_add(sum)),
            output: usage.output,
        };
        let mut input_factor = 1.0;
        let mut output_factor = 1.0;
        if let Some(long) = self.long_context
            && tokens.input > long.above
        {
            input_factor = long.input_factor;
            output_factor = long.output_factor;
        }
        let micro_usd = inputs.iter().map(|(count, rate)| *count as f64 * rate).sum::<f64>()
            * input_factor
            + usage.output as f64 * output * output_factor;
        Charge { tokens, cost_usd: micro_usd / 1e6 + usage.searches as f64 * SEARCH_USD }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cost_matches_claude_codes_own_report() {
        let usage = Usage {
            input: 3000,
            cache_write: 600,
            cache_read: 900,
            output: 150,
            ..Usage::default()
        };
        let charge = Prices::built_in().unwrap().rates("claude-opus-5-6").unwrap().charge(usage);
        assert_eq!(charge.tokens, Tokens { input: 4500, output: 150 });
        assert!((charge.cost_usd - 0.01818).abs() < 1e-9);
    }

    #[test]
    fn a_dated_name_is_known_and_a_longer_one_is_not() {
        let prices = Prices::built_in().unwrap();
        assert_eq!(prices.rates("claude-opus-5-20260301"), prices.rates("claude-opus-5"));
        assert_eq!(prices.rates("claude-opus-5-9"), None);
        assert_eq!(prices.rates("claude-opus-5-ultra"), None);
    }
}
