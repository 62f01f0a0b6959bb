"""Opening IREE devices, and what each kind of device needs beyond IREE."""
