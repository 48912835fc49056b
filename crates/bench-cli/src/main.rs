fn main() -> std::process::ExitCode {
    llmbench::main()
}
