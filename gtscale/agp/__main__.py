from gtscale.cli.agp import main

main()
