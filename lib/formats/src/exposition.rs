//! Prometheus' text format.

use std::fmt::{Display, Write};

/// Label names with their values. metrics-server looks for them in the order of the alphabet.
pub type Labels<'a> = [(&'a str, &'a str)];

/// A page of metrics. The samples of one family must follow its [`Page::family`] with no other between.
#[derive(Default)]
pub struct Page {
    text: String,
    name: &'static str,
    /// Written with the family's first sample, so that one without any leaves no trace.
    heading: Option<String>,
}

/// How many durations fell at or below each bound, in seconds.
#[derive(Clone, Debug, PartialEq)]
pub struct Histogram {
    bounds: &'static [f64],
    buckets: Box<[u32]>,
    count: u64,
    sum: f64,
}

impl Histogram {
    pub fn new(bounds: &'static [f64]) -> Self {
        Self { bounds, buckets: vec![0; bounds.len()].into(), count: 0, sum: 0.0 }
    }

    pub fn add(&mut self, seconds: f64) {
        if let Some((_, bucket)) = self.bounds.iter().zip(&mut self.buckets).find(|(bound, _)| seconds <= **bound) {
            *bucket = bucket.saturating_add(1);
        }
        (self.count, self.sum) = (self.count + 1, self.sum + seconds);
    }

    pub fn count(&self) -> u64 {
        self.count
    }
}

impl Page {
    /// `kind` is `counter`, `gauge` or `histogram`.
    pub fn family(&mut self, name: &'static str, kind: &str, help: &str) -> &mut Self {
        (self.name, self.heading) = (name, Some(format!("# HELP {name} {help}\n# TYPE {name} {kind}\n")));
        self
    }

    /// Adds a sample, if there is a value.
    pub fn sample(&mut self, labels: &Labels, value: Option<impl Display>) {
        self.line("", labels, value, None);
    }

    /// As [`Self::sample`], with the moment of the reading in milliseconds since 1970.
    pub fn sample_at(&mut self, labels: &Labels, value: Option<impl Display>, millisecond: i64) {
        self.line("", labels, value, Some(millisecond));
    }

    pub fn histogram(&mut self, labels: &Labels, it: &Histogram) {
        let mut below = 0;
        for (bound, bucket) in it.bounds.iter().zip(&it.buckets) {
            below += u64::from(*bucket);
            self.line("_bucket", &[labels, &[("le", &bound.to_string())]].concat(), Some(below), None);
        }
        self.line("_bucket", &[labels, &[("le", "+Inf")]].concat(), Some(it.count), None);
        self.line("_sum", labels, Some(it.sum), None);
        self.line("_count", labels, Some(it.count), None);
    }

    fn line(&mut self, suffix: &str, labels: &Labels, value: Option<impl Display>, millisecond: Option<i64>) {
        let (Some(value), text) = (value, &mut self.text) else { return };
        text.extend(self.heading.take());
        text.extend([self.name, suffix]);
        let mut labels = labels.to_vec();
        labels.sort_by_key(|(name, _)| (*name == "le", *name));
        for (index, (name, value)) in labels.iter().enumerate() {
            text.extend([if index == 0 { "{" } else { "," }, name, "=\""]);
            for letter in value.chars() {
                match letter {
                    '\\' | '"' => text.extend(['\\', letter]),
                    '\n' => text.push_str("\\n"),
                    _ => text.push(letter),
                }
            }
            text.push_str(if index + 1 == labels.len() { "\"}" } else { "\"" });
        }
        // Writing to a string cannot fail.
        let _ = match millisecond {
            Some(millisecond) => writeln!(text, " {value} {millisecond}"),
            None => writeln!(text, " {value}"),
        };
    }

    pub fn into_bytes(self) -> Vec<u8> {
        self.text.into_bytes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_are_ordered_and_escaped_and_an_empty_family_is_left_out() {
        let mut page = Page::default();
        page.family("none", "gauge", "Nothing.").sample(&[], None::<u64>);
        page.family("some", "gauge", "Thing.").sample_at(&[("pod", "a\"\\\nb"), ("image", "")], Some(1.5), 7);
        let expected = "# HELP some Thing.\n# TYPE some gauge\nsome{image=\"\",pod=\"a\\\"\\\\\\nb\"} 1.5 7\n";
        assert_eq!(page.text, expected);
    }

    #[test]
    fn a_bucket_counts_all_that_is_below_it() {
        let mut page = Page::default();
        let mut histogram = Histogram::new(&[0.5, 1.0]);
        [0.5, 1.0, 4.0].into_iter().for_each(|seconds| histogram.add(seconds));
        page.family("h", "histogram", "H.").histogram(&[], &histogram);
        let buckets = "h_bucket{le=\"0.5\"} 1\nh_bucket{le=\"1\"} 2\nh_bucket{le=\"+Inf\"} 3\n";
        assert!(page.text.ends_with(&format!("{buckets}h_sum 5.5\nh_count 3\n")), "{}", page.text);
    }
}
