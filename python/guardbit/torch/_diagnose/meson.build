foreach name : [
  '__init__.py',
  'microscope.py',
  'reference.py',
  'sites.py',
  'subject.py',
]
  copies += import('fs').copyfile(
    name,
    install: true,
    install_dir: package_dir / 'torch' / '_diagnose',
    install_tag: package_tag,
  )
endforeach
