"""The monitor that `lmcore serve` shows at /lmcore. Its templates are in lmcore/report/."""
