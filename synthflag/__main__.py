from synthflag.cli import main

raise SystemExit(main())
