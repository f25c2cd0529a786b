from megatron_sdc.cli import main

raise SystemExit(main())
