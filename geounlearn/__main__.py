from geounlearn.cli import main

main()
