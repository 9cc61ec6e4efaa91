"""What a run has to show, for the dashboard and for report.html."""
