from sciencediscovery.cli import main

main(prog_name="sciencediscovery")
