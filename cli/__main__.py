from gpuyard.cli.main import main

main()
