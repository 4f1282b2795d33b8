foreach name : [
  '__init__.py',
  'casts.py',
  'cure.py',
  'emulation.py',
  'halves.py',
  'layers.py',
  'plan.py',
]
  copies += import('fs').copyfile(
    name,
    install: true,
    install_dir: package_dir / 'torch' / '_autocast',
    install_tag: package_tag,
  )
endforeach
