"""What each example is: tables and folders, classes, groups, splits and the audit."""
