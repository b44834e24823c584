from deeplab.cli import main

main()
