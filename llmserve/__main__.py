from llmserve.cli.main import main

main()
