fn main() -> std::process::ExitCode {
    kubeadm_agent::cli::main()
}
