from casebench.cli.main import main

main(prog_name="casebench")
