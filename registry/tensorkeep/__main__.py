from tensorkeep.cli.main import main

main()
