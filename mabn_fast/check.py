from mabn_fast.cli.check import main

if __name__ == "__main__":
    raise SystemExit(main())
