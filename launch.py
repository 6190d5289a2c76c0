"""patchjet's command line. Start with `python launch.py --help`."""

from engine.commands.main import main

if __name__ == "__main__":
    main()
