from gtscale.cli.main import main

main()
