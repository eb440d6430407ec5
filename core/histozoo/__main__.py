from histozoo.cli import main

main()
