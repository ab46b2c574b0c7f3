from tokenmill.cli.main import run

run()
