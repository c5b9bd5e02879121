from enginegate.cli import main

raise SystemExit(main())
