from sweeplab.cli.main import main

main()
