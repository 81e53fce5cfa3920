from piton_sidecar.cli import main

main()
