//! Counts replies, and reports them in pgbench's words.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use anyhow::Result;

const REPORT_EVERY: Duration = Duration::from_secs(1);

pub struct Tally {
    log: Option<BufWriter<File>>,
    sampling_rate: f64,
    total: u64,
    total_at_report: u64,
    reported_at: Instant,
    next_report: Instant,
}

impl Tally {
    pub fn new(log_prefix: Option<&Path>, sampling_rate: f64) -> Result<Self> {
        let path = log_prefix.map(|prefix| prefix.with_extension(std::process::id().to_string()));
        let now = Instant::now();
        Ok(Self {
            log: path.map(File::create).transpose()?.map(BufWriter::new),
            sampling_rate,
            total: 0,
            total_at_report: 0,
            reported_at: now,
            next_report: now + REPORT_EVERY,
        })
    }

    pub fn count(&mut self, client: usize, sent_at: Instant, now: Instant) -> Result<()> {
        self.total += 1;
        if let Some(log) = &mut self.log
            && fastrand::f64() < self.sampling_rate
        {
            let latency = (now - sent_at).as_micros();
            let epoch = SystemTime::now().duration_since(UNIX_EPOCH)?;
            let (seconds, micros) = (epoch.as_secs(), epoch.subsec_micros());
            let number = self.total;
            writeln!(log, "{client} {number} {latency} 0 {seconds} {micros}")?;
        }
        if now >= self.next_report {
            let epoch = SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs_f64();
            let seconds = (now - self.reported_at).as_secs_f64();
            let rate = (self.total - self.total_at_report) as f64 / seconds;
            println!("progress: {epoch:.3} s, {rate:.1} tps");
            (self.total_at_report, self.reported_at) = (self.total, now);
            while self.next_report <= now {
                self.next_report += REPORT_EVERY;
            }
        }
        Ok(())
    }

    pub fn finish(self) -> Result<()> {
        if let Some(mut log) = self.log {
            log.flush()?;
        }
        println!("number of transactions actually processed: {}", self.total);
        Ok(())
    }
}
