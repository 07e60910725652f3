from gnnserve.cli import main

main()
