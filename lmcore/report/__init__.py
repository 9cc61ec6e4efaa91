"""What an output has to show: its journal, and the templates of report.html and the monitor."""
