from bidray.cli import main

main()
