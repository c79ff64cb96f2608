"""What a session has measured: traces, reports and pictures."""
