from polymoe.cli import main

main()
