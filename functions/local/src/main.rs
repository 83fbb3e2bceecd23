// It also overrides `malloc` for SQLite's C code. glibc's allocator would retain the peak heap of every writer thread.
#[cfg(target_os = "linux")]
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    // By default freed memory is retained for one second, which doubles the peak under load.
    #[cfg(target_os = "linux")]
    mimalloc::option_set(mimalloc::sys::mi_option_purge_delay, 0);
    albireo::main()
}
