from runstow.cli.main import main

main()
