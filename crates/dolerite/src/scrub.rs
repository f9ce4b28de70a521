//! The flags of the background scrub.

use bytesize::ByteSize;
use dolerite_node::ScrubConfig;

use crate::limits::{MAX_SIZE, size, time};

#[derive(clap::Args)]
pub struct ScrubArguments {
    /// How much of the databases is read each second in the background, to find damaged pages.
    #[arg(long, env = "DOLERITE_SCRUB_RATE", value_name = "SIZE", value_parser = size(MAX_SIZE),
          default_value_t = ByteSize(ScrubConfig::default().rate))]
    scrub_rate: ByteSize,
    /// The longest time between the starts of two passes over all pages. Short passes come more often.
    #[arg(long, env = "DOLERITE_SCRUB_INTERVAL", value_name = "TIME", value_parser = time,
          default_value_t = ScrubConfig::default().interval.into())]
    scrub_interval: humantime::Duration,
}

impl ScrubArguments {
    pub fn to_config(&self) -> ScrubConfig {
        ScrubConfig {
            rate: self.scrub_rate.0,
            interval: self.scrub_interval.into(),
        }
    }
}
