"""`Dataset`, its views, and the ways to open one."""
