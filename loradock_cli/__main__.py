from loradock_cli.main import main

main()
