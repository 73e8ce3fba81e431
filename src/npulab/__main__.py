from npulab.cli import main

main()
