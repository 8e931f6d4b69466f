//! Tokens and money spent on a model. Part of the stored format.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

use crate::config::Settings;

/// A count of tokens. `input` includes those read from and written to the provider's cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tokens {
    pub input: u64,
    pub output: u64,
}

impl Tokens {
    pub fn total(self) -> u64 {
        self.input.saturating_add(self.output)
    }
}

/// What one or more model requests used, in tokens and in US dollars.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Charge {
    pub tokens: Tokens,
    pub cost_usd: f64,
}

impl Charge {
    /// Whether it has reached `--max-cost` or `--max-tokens`.
    pub fn reaches_limit(self, settings: &Settings) -> bool {
        self.cost_usd >= settings.max_cost.0
            || settings.max_tokens.is_some_and(|most| self.tokens.total() >= most.get())
    }
}

impl AddAssign for Charge {
    fn add_assign(&mut self, other: Self) {
        self.tokens.input = self.tokens.input.saturating_add(other.tokens.input);
        self.tokens.output = self.tokens.output.saturating_add(other.tokens.output);
        self.cost_usd += other.cost_usd;
    }
}
