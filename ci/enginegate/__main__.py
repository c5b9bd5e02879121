from enginegate.cli import console

raise SystemExit(console())
