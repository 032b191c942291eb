from pillarkit.cli import main

main()
