//! CPU and memory usage, read from Linux's `/proc`.

use std::time::Duration;

/// Returns the user and system CPU time of process `pid`.
pub fn get_cpu_time(pid: u32) -> Duration {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    sum_ticks(stat.rsplit_once(") ").unwrap().1.split(' ').skip(11).take(2))
}

/// Returns the non-idle time of all processors since boot.
pub fn get_machine_cpu_time() -> Duration {
    let stat = std::fs::read_to_string("/proc/stat").unwrap();
    let fields: Vec<&str> = stat.split_whitespace().skip(1).take(7).collect();
    sum_ticks([0, 1, 2, 5, 6].into_iter().map(|index| fields[index]))
}

fn sum_ticks<'a>(fields: impl Iterator<Item = &'a str>) -> Duration {
    Duration::from_millis(10 * fields.map(|ticks| ticks.parse::<u64>().unwrap()).sum::<u64>())
}

/// Returns `field` of `/proc/<pid>/status`, such as `RssAnon`, in bytes.
pub fn get_memory_bytes(pid: u32, field: &str) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status.split_once(&format!("{field}:")).unwrap().1.split_whitespace().next().unwrap().parse::<u64>().unwrap() << 10
}

/// Returns the peak resident set size of process `pid`, in MB.
pub fn get_peak_memory_mb(pid: u32) -> f64 {
    get_memory_bytes(pid, "VmHWM") as f64 / 1e6
}
