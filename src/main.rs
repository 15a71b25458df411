fn main() -> std::process::ExitCode {
    ibb_local::main()
}
