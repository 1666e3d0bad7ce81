from mabn_fast.cli.entry import entry

main = entry("export")

if __name__ == "__main__":
    raise SystemExit(main())
