//! The readings of one figure.

use std::time::Duration;

#[derive(Clone, Default)]
pub struct Samples(Vec<f64>);

impl Samples {
    pub fn add(&mut self, value: f64) {
        self.0.insert(self.0.partition_point(|it| *it < value), value);
    }

    /// In milliseconds.
    pub fn time(&mut self, took: Duration) {
        self.add(took.as_secs_f64() * 1e3);
    }

    /// By nearest rank, so that the 99th of fewer than a hundred is the largest.
    pub fn percentile(&self, percent: usize) -> f64 {
        self.0[(self.0.len() * percent).div_ceil(100).max(1) - 1]
    }

    pub fn median(&self) -> f64 {
        self.percentile(50)
    }

    /// The median, with the 99th percentile and the distance between the quartiles where there are several readings.
    pub fn summary(&self) -> String {
        if self.0.is_empty() {
            return String::new();
        }
        let [median, p99, spread] =
            [self.median(), self.percentile(99), self.percentile(75) - self.percentile(25)].map(short);
        if self.0.len() > 1 { format!("{median} ({p99}, {spread})") } else { median }
    }
}

/// With about three digits.
pub fn short(value: f64) -> String {
    let decimals = [100.0, 10.0, 1.0].iter().take_while(|it| value != 0.0 && value < **it).count();
    format!("{value:.decimals$}")
}

/// Prints the head of a table, whose columns are parted by bars.
pub fn head(columns: &str) {
    println!("\n| {columns} |\n|{}", "---|".repeat(columns.split('|').count()));
}
