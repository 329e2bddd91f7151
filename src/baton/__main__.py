from baton.cli.commands import main

main()
