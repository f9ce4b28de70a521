//! Reads `GET /metrics`.

use std::collections::BTreeMap;

use super::Server;

/// Each sample by its name and labels, as they are written.
pub struct Metrics(pub BTreeMap<String, f64>);

impl Metrics {
    pub fn parse(text: &str) -> Self {
        let mut samples = BTreeMap::new();
        for line in text.lines().filter(|line| !line.starts_with('#')) {
            let (series, value) = line.rsplit_once(' ').expect(line);
            let earlier = samples.insert(series.to_owned(), value.parse().expect(line));
            assert_eq!(earlier, None, "{series} is there twice");
        }
        Self(samples)
    }

    /// The sum of the samples that start with `dolerite_` and `series`. There must be one.
    #[track_caller]
    pub fn sum(&self, series: &str) -> f64 {
        let start = format!("dolerite_{series}");
        let found = self.0.iter().filter(|(name, _)| name.starts_with(&start));
        let sum = found.map(|(_, value)| *value).reduce(|sum, one| sum + one);
        sum.unwrap_or_else(|| panic!("there is no {start} in {:#?}", self.0.keys()))
    }
}

impl Server {
    #[track_caller]
    pub fn metrics(&self) -> Metrics {
        let (status, text) = self.get("/metrics").expect("the server answers");
        assert_eq!(status, 200, "{text}");
        Metrics::parse(&text)
    }
}
