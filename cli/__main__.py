from gpuyard.cli.gpuyard.main import main

main()
